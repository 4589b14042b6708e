from hal_conformance.cli import command

command(prog_name="python -m hal_conformance")
