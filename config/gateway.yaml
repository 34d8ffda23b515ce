# These settings let agents read an etcd that only ksr can reach. The Helm chart writes them for you.
# `ksr run` serves the gateway beside its reflectors, and `ksr gateway` serves it alone.
schemas: [v1]

etcd:
  # The gateway needs exactly one endpoint, which is a Unix socket, and no etcd user.
  endpoints: ["unix:///run/etcd/etcd.sock:0"]

gateway:
  # With no host, all addresses of both families.
  listen: ":9192"
  # The gateway's own certificate and key. All the files are read again every 2 s.
  cert-file: server.crt
  key-file: server.key
  # A client may read if its certificate is in one of these files, or was signed by one that is.
  client-ca-files: [ca.crt]
  # A client with exactly this certificate may make every call. It is for a ksr that runs elsewhere.
  # When the file is replaced, the previous certificate counts for 10 more minutes.
  #writer-cert-file: client.crt
