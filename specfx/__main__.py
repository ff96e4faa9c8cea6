from specfx.cli import main

main()
