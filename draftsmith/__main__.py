"""`python -m draftsmith`, the same as the `draftsmith` script."""

from draftsmith.cli import main

if __name__ == "__main__":
    main()
