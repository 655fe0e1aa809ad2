"""What a model was loaded from: its files, configuration, names and checksums, and loading it again."""
