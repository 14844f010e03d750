"""What a torch function mode cannot see. These patches exist only while a recorder is at work."""
