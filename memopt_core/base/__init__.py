"""What a model was loaded from: its files, its tensors' names there, their checksums, and the record of all that."""
