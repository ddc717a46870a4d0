"""`rollmill chain`: its folder, and the checks before its first step."""
