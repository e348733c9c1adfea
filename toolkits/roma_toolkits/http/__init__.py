"""What the toolkits that call HTTP services share."""
