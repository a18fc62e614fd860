"""Holds the parts of `draftsmith refresh`: its folder, the check for drift, the server, and the history's displays."""
