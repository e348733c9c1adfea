from roma_server.cli import main

main()
