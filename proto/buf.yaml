version: v2
lint:
  use: [STANDARD]
  # The folder is named for the Python package, since `agspec` and `proto` are taken.
  except: [PACKAGE_DIRECTORY_MATCH]
breaking:
  use: [FILE]
