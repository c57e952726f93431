"""Sandboxes in virtual machines of their own, on the microvm machine of QEMU."""
