"""Other tools' records, read and written."""
