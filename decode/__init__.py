"""The decode role: grants memory, commits chunks and samples."""
