"""One driver for each runtime, behind `runtimes.contract.Runtime`."""
