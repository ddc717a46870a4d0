"""What the code verifier runs inside its sandboxes. It imports only the standard library."""
