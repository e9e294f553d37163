"""The APIs that clients speak. Each turns its request into a Job, and Events into its reply."""
