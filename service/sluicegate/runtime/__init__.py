"""What we need of Python and the operating system: forks, threads, loops and frames."""
