from shardsmith.cli import main

raise SystemExit(main())
