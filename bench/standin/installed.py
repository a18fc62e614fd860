"""Installs the stand-in when it is imported, for what can only be told to import modules, such as a fork server."""

from bench.standin import install

install()
