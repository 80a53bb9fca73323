"""Reading text and JSON as people save them, and writing stored formats safely."""
