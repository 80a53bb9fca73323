"""What the scaffold adapters share. Private."""
