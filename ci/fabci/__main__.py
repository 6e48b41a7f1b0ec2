from fabci.cli import main

main()
