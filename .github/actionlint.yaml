# GitHub hosts this runner, but actionlint does not know its name yet.
self-hosted-runner:
  labels: [xcode-27]
