from bench.constraint.command import main

main()
