from callgate_gateway.cli import main

main()
