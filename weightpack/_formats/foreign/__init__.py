"""Other tools' files, read without those tools."""
