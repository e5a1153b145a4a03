from rolltape.cli import main

main()
