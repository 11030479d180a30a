from tokenleap.cli import main

main()
