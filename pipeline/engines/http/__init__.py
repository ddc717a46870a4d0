"""The HTTP client that engines share: retries, load balancing and rate limits."""
