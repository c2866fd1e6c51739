from jdelta.cli import main

main()
