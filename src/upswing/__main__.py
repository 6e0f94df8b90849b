from upswing.cli.main import main

main()
