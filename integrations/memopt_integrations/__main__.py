from memopt_integrations.cli import main

main()
