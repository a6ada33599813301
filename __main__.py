from .h3.cli import main

raise SystemExit(main())
