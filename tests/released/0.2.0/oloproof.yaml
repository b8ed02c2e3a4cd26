prices:
  small: {input: 1, output: 2}
redact: [email]
