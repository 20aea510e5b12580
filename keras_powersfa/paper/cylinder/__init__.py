"""Section 6.3 for any object, shared by the `norb` and `turntable` experiments."""
