import sys

from hal.cli import main

main(["conformance", *sys.argv[1:]], prog_name="hal")
