"""Local training: workers step alone, and average their weights between rounds."""
