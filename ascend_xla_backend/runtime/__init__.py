"""What holds arrays and runs Programs and Executables: the emulator, or a card through ACL."""
