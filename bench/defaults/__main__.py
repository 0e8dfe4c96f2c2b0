from bench.defaults.command import main

main()
