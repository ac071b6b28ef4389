"""What users keep and edit: recipe files and saved plans."""
