"""`python -m pdsf_lens`, the form of `pdsf-lens` that launchers such as `torchrun -m` take."""

from pdsf_lens.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
