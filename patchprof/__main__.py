import sys

if __name__ == "__main__":
    # The current folder waits its turn, or a random.py there would replace the standard module.
    sys.path.append(sys.path.pop(0))
    from .cli.main import main

    sys.path.insert(0, sys.path.pop())
    sys.exit(main())
