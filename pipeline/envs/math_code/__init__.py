"""Math problems and programming tasks from the user's file or a Hub dataset."""
