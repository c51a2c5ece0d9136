"""Operations that modify or delete studies, jobs and deliveries."""
