"""KServe v2 over gRPC. It needs the `grpc` extra, and is imported only for --grpc-port."""
