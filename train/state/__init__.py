"""What a run stores in its folder so that it can resume."""
