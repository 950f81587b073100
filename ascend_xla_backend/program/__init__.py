"""The Program: PTO instructions with byte addresses, for a cube core and its two vector cores."""
