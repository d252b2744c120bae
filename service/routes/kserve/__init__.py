"""KServe v2 over REST, with the extensions that Triton's clients use."""
