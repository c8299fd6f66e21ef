# DATA=/path/to/folder docker compose -f docker/compose.yaml up --build
#
# The folder holds the HDF5 files and a feed.toml with a dataset named "train". The containers
# share only the socket folder: batches reach the trainer as shared memory through the socket.

name: h5feed

services:
  feed:
    image: h5feed
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
    volumes:
      - "${DATA:?set DATA to the folder that holds feed.toml}:/data:ro"
      - sockets:/run/h5feed
      - cache:/var/cache/h5feed
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  # A stand-in. Put your own image and command here, and keep the socket folder, the
  # group and the address.
  trainer:
    image: h5feed
    pull_policy: never
    user: "1000:1000"
    entrypoint: [python, /train.py]
    network_mode: none
    volumes:
      - ./train.py:/train.py:ro
      - sockets:/run/h5feed:ro
    group_add: ["10001"]
    environment:
      H5FEED_ADDRESS: ipc:///run/h5feed/feed.sock
    depends_on:
      feed:
        condition: service_healthy

volumes:
  sockets:
  cache:
