from pycudaops.cli import main

main(prog_name="pycudaops")
