"""python -m ascend_xla_backend"""

from ascend_xla_backend.cli.app import main

if __name__ == "__main__":
    main()
