"""python -m ling_jax, the same as the ling-jax command."""

from ling_jax.cli.app import main

if __name__ == "__main__":
    main()
