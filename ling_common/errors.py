"""The base of each package's error for bad input."""


class UserError(ValueError):
    """Input that cannot be used. Its text says what is wrong, and then what to do.

    `problem` and `fix` hold the two parts, for a program that reports them apart. `fix` is empty
    if the message was given whole.
    """

    def __init__(self, message: str, *, fix: str = "") -> None:
        super().__init__(f"{message} {fix}" if fix else message)
        self.problem = message
        self.fix = fix
