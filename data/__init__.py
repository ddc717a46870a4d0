"""Small task data that ships in the wheel."""
