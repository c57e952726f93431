// Makes the history entry of a page that answers a form a GET, so that Back and reload do not send it again.
history.replaceState(null, "", location.href);
